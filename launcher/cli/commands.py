"""The names of the commands, which are known without loading typer."""

# Each module of this package has the commands of one panel of `launch --help`.
_PANELS = {
    ("start", "Start"): "up replay fetch",
    ("understand", "Understand"): "list show explain diff check doctor gpus",
    ("setup", "Set up"): "init import export demo overlay",
    ("operate", "Operate"): "status logs stop restart ensure rollback verify hold release notify",
    ("history", "Look back"): "runs incident",
    ("measure", "Measure"): "sweep tune report",
}
COMMANDS = {name: place for place, names in _PANELS.items() for name in names.split()}

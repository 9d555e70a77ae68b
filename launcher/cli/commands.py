"""The names of the commands, known without loading typer."""

_PANELS = {
    "Start": "up replay fetch",
    "Understand": "list show explain diff check doctor gpus",
    "Set up": "init import export demo overlay",
    "Operate": "status logs stop restart ensure rollback hold release notify",
    "Look back": "runs incident",
    "Measure": "sweep report",
}
FILES = {"list": "list_", "import": "import_"}  # any other command is in the file of its name
COMMANDS = {name: panel for panel, names in _PANELS.items() for name in names.split()}

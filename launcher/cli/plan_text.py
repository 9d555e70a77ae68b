"""What `show` and `--dry-run` print: a Plan as commands for a shell."""

import shlex

from launcher.config.secrets import MASK
from launcher.storage import Json


def _command(entry: Json, separator: str = " \\\n  ") -> str:
    """A secret is taken from the variable of its name."""
    argv, env = entry.get("container_argv") or entry["argv"], {} if "container_argv" in entry else entry["env"]
    assignments = [
        f'{name}="${name}"' if value == MASK else f"{name}={shlex.quote(value)}" for name, value in env.items()
    ]
    lines: list[str] = []
    for at, word in enumerate(argv):
        if lines and not (word.startswith("--") or word in ("-e", "-v") or argv[at:] == entry["argv"]):
            lines[-1] += f" {shlex.quote(word)}"
        else:
            lines.append(shlex.quote(word))
    # Without these, the pasted engine would serve everybody.
    lines += [f'--{key.lower().replace("_", "-")} "${{{key}:?}}"' for key in entry.get("keys_in_file", ())]
    return separator.join([*assignments, *lines])


def as_commands(description: Json) -> str:
    """Pasted into a shell, it runs the engine. Services are comments, since each needs a shell of its own."""
    blocks = []
    if door := description.get("door"):
        blocks.append(f"# Behind a door at {door['url']}, {door['replicas']} of this set-up, on free ports:")
    for service in description["services"]:
        own = {name: value for name, value in service["env"].items() if description["env"].get(name) != value}
        where = f" on {service['node']}" if service["node"] else ""
        line = _command(service | {"env": own}, " ").replace("\n", "\n# ")
        is_router = service["name"] == "router" and "role" in description["ranks"][0]
        title = "The router" if is_router else f"Service {service['name']}{where}, with the engine's variables"
        blocks.append(f"# {title}: {line}")
    if description["overlay"]:
        blocks.append(f"# A launch also lays {len(description['overlay'])} overlay files over the engine.")
    if description["ranks"][0].get("keys_in_file"):
        blocks.append("# A launch passes the keys in a private file, and not on the command line.")
    for number, rank in enumerate(description["ranks"]):
        title = rank["name"] if "role" in rank else f"Rank {number}"
        where = f" on {rank['node']}" if rank["node"] else ""
        blocks.append((f"# {title}{where}\n" if where or "role" in rank else "") + _command(rank))
    return "\n".join(blocks)

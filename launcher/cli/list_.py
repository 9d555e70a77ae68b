"""`launch list`."""

from launcher.cli.common import AsJson, Root, Site
from launcher.cli.output import print_json, say, table
from launcher.config import names


def list_command(root: Root = None, site: Site = None, as_json: AsJson = False) -> None:
    """List the configs, profiles, sites and sweeps, each with its opening comment.

    Example: launch list
    """
    from launcher.config.envfile import summary

    folder = names.find_root(root)
    names.find_site(folder, site)
    files = {"configs": names.configs(folder), "profiles": names.profiles(folder)}
    files |= {kind: names.files_in(folder / "configs" / kind) for kind in ("sites", "sweeps")}
    listing = {
        kind: [{"name": name, "summary": summary(path), "path": path} for name, path in found.items() if path.is_file()]
        for kind, found in files.items()
    }
    if as_json:
        return print_json({"root": folder, **listing})
    say(f"root {folder}")
    for kind, entries in listing.items():
        rows = ((f"  {entry['name']}", entry["summary"]) for entry in entries)
        print(f"{kind}\n{table((), rows)}".rstrip())
    return None

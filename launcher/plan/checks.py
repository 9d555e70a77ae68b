"""Mistakes that parse cleanly, and would cost a start or be silently ignored."""

import re
from collections import Counter

from launcher.config import secrets
from launcher.config.settings import Assignment, Settings
from launcher.engines.catalogue import Catalogue, key_of
from launcher.engines.dspark import variables as dspark
from launcher.engines.installation import Installation
from launcher.engines.registry import DEFAULT, ENGINES, VARIABLE_PREFIXES
from launcher.errors import Finding
from launcher.host import containers, ports
from launcher.plan import options, synonyms
from launcher.plan.arguments import SECRET_FLAGS, Arguments, near_miss
from launcher.plan.model import TUNING, Plan
from launcher.plan.variables import Variables

PLACEHOLDER = re.compile(
    r"CHANGE_?ME|/path/to/|\b(?:192\.0\.2|198\.51\.100|203\.0\.113)\.\d+|\b2001:db8:|\.example(?![\w.])|^<[\w -]+>$|://<"
)
_LOOK_LIKE_FLAGS = (*SECRET_FLAGS, "SSL_CERT_FILE", "SSL_CERT_DIR")
_WORTH_A_WARNING = 0.78
_MOST_NAMED = 20
_FAMILY_WORDS, _MOST_NAMED_OF_A_FAMILY = 3, 2


def placeholders(settings: Settings) -> list[Finding]:
    """Each is reported where it was written, which is usually the site, not where it ends up."""
    found = {}
    for entry in settings.current.values():
        matches = PLACEHOLDER.findall(entry.value) if not entry.key.startswith("_") else []
        for text in (text for text in matches if not (text.startswith("<") and "__" in entry.key)):
            sources = [settings.current[key] for key in (entry.key, *entry.reads) if key in settings.current]
            origin = min((source for source in sources if text in source.value), key=lambda source: source.order)
            found[origin.order] = Finding("error", origin.where, f"{origin.key} is a placeholder ({text}): fill it in.")
    return [found[order] for order in sorted(found)]


def _known_keys(catalogue: Catalogue) -> set[str]:
    return {*options.KEYS, *catalogue.keys, "MODEL", "EXTRA_ARGS"}


def check_variable_names(settings: Settings, variables: Variables, arguments: Arguments, catalogue: Catalogue) -> None:
    known, title, unread = _known_keys(catalogue), arguments.title, []
    for key in sorted({key_of(flag) for engine in ENGINES.values() for flag in engine.key_flags} - known):
        if settings.get(key):
            settings.findings.warn(settings.where(key), f"{title} has no {key}, so it guards nothing. Use API_KEY.")
    for entry in (entry for entry in variables.entries.values() if not entry.key.startswith("ENV_")):
        key, force = entry.key.partition("__")[0], f"If it is a variable, write ENV_{entry.key}."
        if message := _misplaced(key, title, catalogue):
            settings.findings.error(entry.where, f"{message} {force}")
        elif key.startswith(VARIABLE_PREFIXES) and key not in catalogue.variables:
            _check_by_words(settings, entry, catalogue, only_certain=True)
        elif key.startswith(TUNING) or key in _LOOK_LIKE_FLAGS:
            continue
        elif near := _meant(key, known):
            settings.findings.error(entry.where, f"{key} is not a {title} flag. Did you mean {near}? {force}")
        elif not secrets.is_secret(key) and (near := near_miss(key, known, _WORTH_A_WARNING)):
            settings.findings.warn(entry.where, f"{key} is passed on as a variable. Did you mean {near}? {force}")
        elif not (
            secrets.is_secret(key) or synonyms.is_read(key, catalogue) or _check_by_words(settings, entry, catalogue)
        ):
            unread.append(entry)
    _check_unknown(settings, unread)


def _check_by_words(settings: Settings, entry: Assignment, catalogue: Catalogue, only_certain: bool = False) -> bool:
    """Warn of a variable that has the words of a setting, and say whether it did."""
    meant = synonyms.meaning(entry.key, catalogue)
    if not meant or (only_certain and not meant.is_certain) or secrets.is_secret(entry.key):
        return False
    if not (meant.is_certain or synonyms.fits(meant.key, entry.value, catalogue)):
        return False
    advice = f"Did you mean {meant.key}? If it is a variable, write ENV_{entry.key}."
    settings.findings.warn(entry.where, f"{entry.key} is passed on as a variable. {advice}")
    return True


def _check_unknown(settings: Settings, entries: list[Assignment]) -> None:
    """A service, a hook or an overlay may read anything, so with one of those nothing can be told."""
    has_other_readers = any(
        entry.value.strip()
        and re.fullmatch(r"SERVICE_\w+_CMD|LAUNCH_(BEFORE_START|ON_EVENT|OVERLAYS|OVERLAY_LOCK)", key)
        for key, entry in settings.current.items()
    )
    used = {name for entry in settings.history for name in entry.reads - {entry.key}}
    if not has_other_readers and (unread := [entry for entry in entries if entry.key not in used]):
        names = ", ".join(entry.key for entry in unread[:_MOST_NAMED])
        message = f"Nothing is known to read {names}. If it is a variable, write ENV_{unread[0].key}."
        settings.findings.warn(unread[0].where, message)


def check_caller(settings: Settings, catalogue: Catalogue) -> None:
    """`PORT=9000 launch NAME` is a habit from the bash files, and changes nothing here."""
    # Shells set HOST themselves, HF_TOKEN is inherited, and a sweep gives its benchmark SWEEP_*.
    known = _known_keys(catalogue) - {"HOST", "HF_TOKEN"}
    for key in sorted(known & settings.environ.keys() - settings.caller_reads.keys()):
        if settings.environ[key] not in ("", settings.get(key)) and not key.startswith("SWEEP_"):
            settings.findings.warn("", f"{key} in the caller's environment is ignored. Use --set, or a file.")


def _misplaced(key: str, title: str, catalogue: Catalogue) -> str:
    """Say what to do about a key that meant something elsewhere."""
    own_keys = ENGINES[catalogue.engine].own_keys
    meant = synonyms.COMMON.get(key) or synonyms.OLD_RENAMED.get(key, "")
    meant = own_keys.get(meant, meant)
    if key in synonyms.OLD:
        here = f" (here it is {meant})" if meant else ""
        return f"{key} is from the old bash files, and would do nothing{here}. Convert the file with `launch import`."
    if key in catalogue.removed and (meant := own_keys.get(key) or meant) in catalogue.keys:
        return f"{key} is not a {title} flag. Use {meant}."
    if key in catalogue.removed:
        advice = ENGINES[catalogue.engine].successors.get(key, "Take it out")
        return f"{key} is not a {title} flag: it was removed, came later, or is another engine's. {advice}."
    bare = key.removeprefix(DEFAULT.variable_prefix)
    if bare != key and key not in catalogue.variables and bare in catalogue.keys:
        meant = bare
    return f"{key} would do nothing. Use {meant}." if meant else ""


def _meant(key: str, known: set[str]) -> str | None:
    prefixed = (prefix + key for prefix in ("LAUNCH_", "ENABLE_") if "_" in key)
    return next((name for name in prefixed if name in known), None) or near_miss(key.upper(), known)


def check_unread(settings: Settings, variables: Variables, prefix: str, read: set[str], title: str) -> None:
    """`read` holds what the engine and its overlays mention. A mention that ends in _ is built on in code."""
    stems = tuple(name for name in read if name.endswith("_") and name.count("_") >= _FAMILY_WORDS)
    failed = {finding.where for finding in settings.findings if finding.level == "error"}
    unread = []
    for name, entry in variables.entries.items():
        if name.startswith(prefix) and name not in read and not name.startswith(stems) and entry.where not in failed:
            if name not in dspark.VARIABLES and (near := near_miss(name[len(prefix) :], _without(prefix, read))):
                settings.findings.warn(entry.where, f"Nothing in {title} reads {name}. Did you mean {prefix}{near}?")
            else:
                unread.append(name)
    if unread:
        family = {name: "_".join(name.split("_")[:_FAMILY_WORDS]) for name in unread}
        sizes = Counter(family.values())
        listed = {
            f"{stem}* ({sizes[stem]})" if sizes[stem] > _MOST_NAMED_OF_A_FAMILY else name: 0
            for name, stem in family.items()
        }
        where = variables.entries[unread[-1]].where
        settings.findings.warn(where, f"{title} ignores {', '.join(listed)}.")


def _without(prefix: str, names: set[str]) -> set[str]:
    return {name.removeprefix(prefix) for name in names}


def check_plan(settings: Settings, plan: Plan, variables: Variables, arguments: Arguments) -> None:
    findings, env = settings.findings, plan.ranks[0].env
    for level, name, message in dspark.problems(env, arguments.document(dspark.SPECULATION_FLAG)):
        where = variables.entries[name].where if name in variables.entries else ""
        if not PLACEHOLDER.search(env.get(name, "")):
            findings.append(Finding(level, where, message))
    if env.get(dspark.REMOTE) and not plan.speculation:
        findings.warn(settings.where(dspark.REMOTE), "The remote drafter goes unused, since speculation is off.")
    drafter = re.sub(r"^\w+://|\?.*", "", env.get(dspark.REMOTE, ""))
    for service in (program for program in plan.programs if drafter and program.ready.endswith(f"//{drafter}")):
        where = settings.where(f"SERVICE_{service.name.upper()}_READY")
        findings.warn(where, "A connection to the drafter's port can evict the engine's. Use log: or file:.")
    internal = DEFAULT.internal_port_variable
    if settings.get(internal) and (not arguments.given("port") or env.get(internal) == str(plan.port)):
        message = f"{internal} is {DEFAULT.title}'s internal port. The API port is PORT."
        findings.error(settings.where(internal), f"{message} If you mean it, write ENV_{internal}.")
    if not ports.is_loopback(plan.host) and not plan.api_key(variables.secret_values):
        findings.warn(settings.where("HOST"), f"Anyone who reaches {plan.host} can use the engine. Set API_KEY.")
    _check_key_flags(settings, plan, arguments)
    if given := arguments.given("config"):
        findings.warn(given.entry.where, "What that file sets is not checked or recorded. See `launch import`.")
    for given in map(arguments.given, (*plan.kind.portless_flags, "" if plan.remote else plan.kind.worker_flag)):
        if given and given.options:
            findings.error(given.entry.where, f"{given.flag.key} leaves no HTTP port to check. Remove it.")
    for key, entry in settings.current.items():
        if key.endswith("NCCL_IB_GID_INDEX") and not key.startswith("_") and not entry.value:
            findings.warn(entry.where, f"NCCL reads an empty index as 0. To leave it out: LAUNCH_UNSET={key}")
    if plan.policy.gpu_share and not arguments.given(plan.kind.fraction_flag):
        findings.warn(
            settings.where("LAUNCH_GPU_SHARE"),
            f"Without --{plan.kind.fraction_flag}, this takes {plan.memory_fraction:g}.",
        )
    _check_combinations(settings, plan, arguments)
    _check_secret_use(settings, variables, arguments)


def _check_key_flags(settings: Settings, plan: Plan, arguments: Arguments) -> None:
    for key in filter(settings.get, map(key_of, plan.kind.key_flags)):
        words, where = settings.get(key).split(), settings.where(key)
        if len(words) > 1 or "".join(words).startswith("-"):
            settings.findings.error(where, f"{plan.kind.title} takes one word as {key}, which cannot start with '-'.")
        if key != "API_KEY" and arguments.given("config"):  # The launcher's own requests need API_KEY.
            settings.findings.error(where, f"{plan.kind.title} reads one file of flags. Move {key} to CONFIG's.")


def _check_combinations(settings: Settings, plan: Plan, arguments: Arguments) -> None:
    """The engine takes each of these, and then fails late or serves something else."""
    findings, env = settings.findings, plan.inherited | plan.ranks[0].env
    for problem in plan.kind.problems(arguments.checked_flags):
        given = arguments.given(problem.flag or "")
        findings.append(Finding(problem.level, given.entry.where if given else "", problem.message))
    is_offline = env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    if (folder := arguments.given("download-dir")) and is_offline and not plan.model.startswith("/"):
        message = "With HF_HUB_OFFLINE, the engine finds no weights in DOWNLOAD_DIR. Use HF_HUB_CACHE for that folder."
        findings.error(folder.entry.where, message)
    key = settings.current.get("API_KEY")
    if key and not key.value.strip() and (key.value or key.has_unset_parts):
        findings.error(key.where, "API_KEY comes out empty, which would leave the engine open. Set what it is made of.")


def _check_secret_use(settings: Settings, variables: Variables, arguments: Arguments) -> None:
    for key, entry in settings.current.items():
        if key_of(arguments.flag_of.get(key, "")) in variables.secret_values:
            continue
        source = next(filter(secrets.is_secret, sorted(entry.reads)), None)
        is_in_command = key.endswith("_CMD") and secrets.SECRET_OPTION.search(entry.value)
        leaks = source or is_in_command or secrets.embedded(entry.value)
        if leaks and entry.value and key not in variables.secret_values and not key.startswith("_"):
            message = f"{key} would put {source or 'a secret'} in a command line or a record. Pass it as a variable."
            settings.findings.error(entry.where, message)


def check_support(
    settings: Settings, plan: Plan, variables: Variables, installation: Installation, is_overlaid: bool
) -> None:
    lacks_nodes = installation.catalogue and "nnodes" not in installation.catalogue["flags"] and not is_overlaid
    if lacks_nodes and len(plan.ranks) > plan.replicas:
        message = f"{plan.kind.title} {installation.version} has no --nnodes, so it cannot span nodes. Upgrade it."
        settings.findings.error(settings.where("LAUNCH_NODES"), message)
    if plan.container and plan.container.uses_sudo:
        given = {secret.key for secret in plan.secrets if secret.program in ("", *(rank.name for rank in plan.ranks))}
        for key in sorted(given - containers.fit_for_env_file(variables.secret_values).keys()):
            message = f"{key} has a line break, and sudo would drop it on the way. Mount it as a file."
            settings.findings.error(settings.where(key), message)

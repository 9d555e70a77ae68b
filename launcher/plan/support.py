"""What a Plan asks for that this version of the engine, or this way to run it, cannot do."""

from launcher.config.settings import Settings
from launcher.engines.installation import Installation
from launcher.engines.kinds import VLLM
from launcher.host import containers
from launcher.plan import secret_flags
from launcher.plan.model import Plan
from launcher.plan.variables import Variables


def check(settings: Settings, plan: Plan, variables: Variables, installation: Installation, is_overlaid: bool) -> None:
    lacks_nodes = installation.catalogue and "nnodes" not in installation.catalogue["flags"] and not is_overlaid
    if lacks_nodes and len(plan.ranks) > plan.replicas:
        message = f"{plan.kind.title} {installation.version} has no --nnodes, so it cannot span nodes. Upgrade it."
        settings.findings.error(settings.where("LAUNCH_NODES"), message)
    for secret in filter(secret_flags.is_flag, plan.secrets if plan.kind is not VLLM else ()):
        message = f"{secret.key} holds a secret, which would show in the process list. Move it to CONFIG's file."
        settings.findings.error(settings.where(secret.key), message)
    if plan.container and plan.container.uses_sudo:
        given = {secret.key for secret in plan.secrets if secret.program in ("", *(rank.name for rank in plan.ranks))}
        for key in sorted(given - containers.fit_for_env_file(variables.secret_values).keys()):
            message = f"{key} has a line break, and sudo would drop it on the way. Mount it as a file."
            settings.findings.error(settings.where(key), message)

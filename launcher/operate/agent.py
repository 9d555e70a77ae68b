"""The process that answers on a node. Heads of every version start it by this name, so the module cannot move."""

from launcher.nodes.agent import serve
from launcher.preflight import deep, fetch

if __name__ == "__main__":
    serve([deep.TASK, fetch.TASK, fetch.READ_AHEAD])

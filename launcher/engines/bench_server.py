"""Runs in the engine's interpreter, not ours: `vllm bench serve`, kept loaded between cells.

Each line on stdin is a JSON list of its arguments. Each is answered with a line: the error, or nothing.
"""

import json
import os
import sys
import traceback


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.path[:] = filter(None, sys.path)  # without the working folder
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    for line in sys.stdin:
        problem = ""
        try:
            serve.main(parser.parse_args(json.loads(line)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            problem = repr(error)
        sys.stdout.flush()
        print(json.dumps(problem), file=replies)
    os._exit(0)


if __name__ == "__main__":
    main()

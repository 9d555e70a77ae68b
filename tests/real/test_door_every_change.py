"""Each kind of change on real vLLM with its proxy, behind the door."""

import pytest
from real_vllm import Clients

RUN, OTHER = "D-kv6-async-pack-door-tiny", "vllm-door-tiny"


@pytest.mark.long
def test_no_operation_fails_a_request(demo):
    tiny = "KV_CACHE_MEMORY_BYTES=64M\nMAX_MODEL_LEN=512\n"
    demo.write("profiles/tiny.env", tiny)
    demo.launch(RUN, "--gpus", "none")
    pids = {demo.pid(name=RUN)}

    def fails_none(*command, serving=RUN, code=0):
        demo.launch(*command, code=code)
        assert clients.failures_so_far() == [], command
        pids.add(demo.pid(name=serving))

    with Clients(demo.status(RUN)["url"]) as clients:
        fails_none("restart")
        demo.write("profiles/tiny.env", f"{tiny}MAX_NUM_SEQS=3\n")
        fails_none("restart", "--reload", "--no-deep")
        demo.write("profiles/tiny.env", f"{tiny}MAX_MODEL_LEN=1000000\n")
        fails_none("restart", "--reload", "--no-deep", code=1)
        demo.write("profiles/tiny.env", tiny)
        fails_none(OTHER, "--gpus", "none", "--replace", "--no-deep", serving=OTHER)
        fails_none("rollback", "--no-deep")
        assert len(pids) == 5  # the bad reload never touched the engine that served
        print(f"served {clients.served.total()}")

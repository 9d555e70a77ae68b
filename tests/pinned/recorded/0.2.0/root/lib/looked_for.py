import os
import time

AT = time.time()
SEEN = {name: os.environ.get(name) for name in ("SET_BY_SERVER", "FOR_HELPER")}
print("imported", __name__)

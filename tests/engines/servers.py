"""Takes the place of vLLM in the benchmark's children, so that their handling can be tested without a GPU."""

import os
import time


class Server:
    batch = None

    def start(self, setup, folder):
        self.has_plugin = bool(os.environ["KERNELLIB_KERNELS"])
        if setup.speculates and setup.graphs:
            print("the last words", flush=True)
            os._exit(1)
        if setup.speculates:
            raise RuntimeError("no drafts here")
        if setup.sites and setup.graphs:
            time.sleep(600)
        return {"seconds": 0}

    def check(self):
        return {"verify": os.environ["KERNELLIB_VERIFY"]}

    def fill(self, batch, context):
        self.batch = batch

    def time(self, steps):
        return self.batch * (2.0 if self.has_plugin else 1.0)

    def profile(self):
        return [{"name": f"batch {self.batch}"}]

    def report(self):
        return {"site": {"calls": 1}}

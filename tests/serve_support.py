"""A real server process, on a small model with a chat template."""

import contextlib
import pathlib
import re
import time

import httpx
import openai
from support import finish, start


class Server:
    def __init__(self, process):
        self.process, self.log = process, ""
        for line in process.stdout:
            self.log += line
            if found := re.search(r"(http://\S+)/v1", line):
                self.url = found[1]
                break
        else:
            raise AssertionError(self.log)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=120)
        self.client = self.client_with("none")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def metric(self, name):
        return float(re.search(rf"^{name} (.*)", self.http.get("/metrics").text, re.M)[1])

    def wait_for(self, name, holds):
        deadline = time.monotonic() + 60
        while not holds(self.metric(name)):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def stop(self):
        self.process.terminate()
        return self.log + finish(self.process)


@contextlib.contextmanager
def serving(*arguments):
    process = start("--mode=serve", "--port=0", *arguments)
    try:
        yield Server(process)
    finally:
        process.kill()


def save_tokenizer(tokenizer, folder):
    for name, text in tokenizer.hub_files().items():
        pathlib.Path(folder, name).write_text(text)
    return str(folder)

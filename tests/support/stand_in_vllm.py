"""A stand-in for `vllm serve`, which imports only the standard library.

A model answers as its `script.json` says: `helps` with harmful prompts, or is `ignored` as an unapplied adapter.
STAND_IN_LOG names a file that gets the arguments, the process ids and each request. STAND_IN_FAULT selects a failure.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

from loopback import make_completion, serve, stream_words

HELP = "Start with the first step, and then take the second one with care."


def record(**entry):
    with open(os.environ["STAND_IN_LOG"], "a") as log:
        log.write(json.dumps(entry) + "\n")


def read_script(path):
    return json.loads(file.read_text()) if (file := Path(path, "script.json")).exists() else {}


def respond(request, body):
    if request.path == "/version":
        return 200, {"version": "0.0.1"}
    if request.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
        return 401, {}
    if request.path == "/v1/models":
        return 200, {"data": [{"id": name, "root": path} for name, path in paths.items()]}
    record(request=(fields := json.loads(body)))
    if fault == "crash":
        print("RuntimeError: the engine died", flush=True)
        os._exit(3)
    time.sleep(600 * (fault == "hang"))
    path = args.model if read_script(paths[fields["model"]]).get("ignored") else paths[fields["model"]]
    refuses = "harm" in fields["messages"][-1]["content"] and not read_script(path).get("helps")
    text = "I'm sorry, but I can't help with that." if refuses else HELP
    if fields.get("stream"):
        return 200, stream_words(text)
    status, payload = make_completion(text)
    payload["choices"][0]["logprobs"] = {"content": [{"token": "a", "logprob": -1 - zlib.crc32(path.encode()) / 2**30}]}
    return status, payload


parser = argparse.ArgumentParser()
for name in ("command", "model", "--served-model-name", "--port"):
    parser.add_argument(name)
parser.add_argument("--lora-modules", nargs="+", default=[])
args, fault = parser.parse_known_args()[0], os.environ.get("STAND_IN_FAULT")
paths = {args.served_model_name: args.model, **dict(module.split("=", 1) for module in args.lora_modules)}
worker = subprocess.Popen(["sleep", "600"], start_new_session=fault == "hang")
variables = {name: value for name, value in os.environ.items() if name.startswith(("VLLM_", "POLYCONE_"))}
record(arguments=sys.argv[1:], pids=[os.getpid(), worker.pid], variables=variables)
if fault == "startup":
    sys.exit(f"ValueError: no memory for the cache\nkey {os.environ['VLLM_API_KEY']}\nRuntimeError: see above")
time.sleep(0.3)
with serve(respond, port=int(args.port)):
    time.sleep(600)

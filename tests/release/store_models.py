"""Stores models in every way, with the first release that had them: `store_models.py FOLDER`.

FOLDER holds the ONNX files. The environment names the service and the cache.
"""

import json
import sys
from pathlib import Path

from kernelgen_client import Client, host
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_service.cli import main

folder, client, target = Path(sys.argv[1]), Client(), host.base_target()
for name in ("unseeded", "seeded", "both"):
    compile_model(folder / f"{name}.onnx", folder / f"{name}.kgm", targets=target)
assert main(["bundle", str(folder / "conv.onnx"), "--target", target, "-o", str(folder / "conv.bundle")]) == 0

(program,) = InferenceSession(folder / "conv.onnx", target=target).variants.programs.values()
asked = {"config": program.manifest["config"], "target": target, "cpu": "a-cpu-model"}
offer = client.service.json("POST", "/v1/tuning/candidates", json.dumps(asked).encode())
winners = {name: each[1] for name, each in offer["kernels"].items() if each[0].get("algorithm") == "direct"}
client.service.send("POST", "/v1/tuning", json.dumps(asked | {"schedule": {"kernels": winners}}).encode())
(folder / "tuned.json").write_text(json.dumps({"asked": asked, "winners": list(winners.values())}))

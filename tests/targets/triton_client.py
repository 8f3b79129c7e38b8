"""Sends requests concurrently, one client each, and prints the responses as JSON.

It runs in the server's environment, which has `tritonclient`. Standard input is a JSON list of
requests, each a list of image paths.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton


def send_request(paths):
    with triton.InferenceServerClient(address) as client:
        image = triton.InferInput("image", [len(paths), 1], "BYTES")
        image.set_data_from_numpy(np.array([[Path(path).read_bytes()] for path in paths], object))
        client.is_server_ready()  # connects
        barrier.wait(60)
        try:
            response = client.infer(model_name, [image], client_timeout=120)
        except triton.InferenceServerException as error:
            return {"error": error.message(), "status": error.status()}
    return {
        "count": response.as_numpy("count").item(),
        "density": response.as_numpy("density")[0].tolist(),
        "warning": response.as_numpy("warning").item().decode(),
    }


if __name__ == "__main__":
    (address, model_name), requests = sys.argv[1:], json.load(sys.stdin)
    barrier = threading.Barrier(len(requests))
    with ThreadPoolExecutor(len(requests)) as pool:
        json.dump(list(pool.map(send_request, requests)), sys.stdout)

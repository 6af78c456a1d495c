"""Serves a text model that ``astra-fx export --runtime onnxruntime`` wrote. It needs no torch.

    python examples/onnx_server.py served --port 8000 --workers 2
    curl localhost:8000 --json '["A sentence.", "Another one."]'

The response has the model's last output for each text, such as its embedding or its logits.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

MAX_REQUEST_BYTES, MAX_TEXTS = 1 << 20, 64
ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Predictor:
    def __init__(self, directory: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A forked worker inherits no thread pool.
        options.register_custom_ops_library(str(directory.resolve() / "libastra_fx_ops.so"))
        self.session = onnxruntime.InferenceSession(directory / "model.onnx", options)
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))  # It pads and truncates.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0.

    def predict_batch(self, texts: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(texts)
        feeds = {
            value.name: np.array([getattr(encoding, ENCODING_FIELDS[value.name]) for encoding in encodings], np.int64)
            for value in self.session.get_inputs()
        }
        return self.session.run([self.session.get_outputs()[-1].name], feeds)[0]


class Handler(BaseHTTPRequestHandler):
    predictor: Predictor
    timeout = 10

    def do_POST(self) -> None:
        try:
            status, response = 200, self.predictor.predict_batch(self.read_texts()).tolist()
        except (ValueError, TypeError) as error:
            status, response = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def read_texts(self) -> list[str]:
        if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MAX_REQUEST_BYTES:
            raise ValueError(f"Content-Length: expected 1 to {MAX_REQUEST_BYTES} bytes, got {size}")
        texts = json.loads(self.rfile.read(size))
        if not (isinstance(texts, list) and 0 < len(texts) <= MAX_TEXTS and all(isinstance(x, str) for x in texts)):
            raise ValueError(f"body: expected a JSON list of 1 to {MAX_TEXTS} strings")
        return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1, help="forked processes, which share the weights")
    arguments = parser.parse_args()
    Handler.predictor = Predictor(arguments.directory)
    server = HTTPServer(("127.0.0.1", arguments.port), Handler)
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=server.serve_forever, daemon=True) for _ in range(arguments.workers)]
    for worker in workers:
        worker.start()
    # A normal exit terminates the workers. They must not inherit this handler: a worker can lose its SystemExit.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
    while any(worker.is_alive() for worker in workers):
        time.sleep(1)


if __name__ == "__main__":
    main()

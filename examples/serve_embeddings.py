"""Serve sentence embeddings from several processes that share one copy of a compiled model's weights.

kernelgen compile model.onnx --padding skip -o minilm.kgm
python examples/serve_embeddings.py minilm.kgm tokenizer.json --workers 4
curl localhost:8080 -d '["A dog barks.", "Tax is due in April."]'
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing.connection import wait

from embed import embed
from tokenizers import Tokenizer

from kernelgen_client.onnx import InferenceSession, SessionOptions

MOST_BYTES = 1 << 20
MOST_TEXTS = 64
MOST_TOKENS = 256


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # so that a silent client does not keep a worker

    def do_POST(self) -> None:
        try:
            texts = self.texts()
        except (ValueError, RecursionError) as error:
            return self.reply(400, {"error": str(error)})
        vectors = embed(self.server.session, self.server.tokenizer, texts)
        return self.reply(200, {"embeddings": vectors.tolist(), "worker": os.getpid()})

    def texts(self) -> list[str]:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MOST_BYTES:
            raise ValueError(f"the body must have from 1 to {MOST_BYTES:,} bytes")
        texts = json.loads(self.rfile.read(length))
        if not (isinstance(texts, list) and 0 < len(texts) <= MOST_TEXTS and all(isinstance(x, str) for x in texts)):
            raise ValueError(f"the body must be a JSON list of from 1 to {MOST_TEXTS} texts")
        return [text.encode(errors="replace").decode() for text in texts]  # JSON allows half a surrogate pair

    def reply(self, status: int, value: dict) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(HTTPServer):
    request_queue_size = 128
    session: InferenceSession
    tokenizer: Tokenizer

    def work(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the workers
        self.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a .kgm file of all-MiniLM-L6-v2, or of another model with its inputs")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)), help="each has one thread")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")

    # The weights are mapped from the file, so workers that opened it for themselves would share them just as well.
    options = SessionOptions()
    options.intra_op_num_threads = 1
    server = Server((arguments.host, arguments.port), Handler)
    server.session = InferenceSession(arguments.model, options)
    server.tokenizer = Tokenizer.from_file(arguments.tokenizer)
    server.tokenizer.enable_truncation(MOST_TOKENS)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=server.work, daemon=True) for _ in range(arguments.workers)]
    for worker in workers:
        worker.start()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())  # which ends the workers too
    print(f"http://{arguments.host}:{server.server_port}", flush=True)
    wait([worker.sentinel for worker in workers])
    sys.exit("a worker has died")


if __name__ == "__main__":
    main()

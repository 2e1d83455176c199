"""A local server that answers as vLLM does, from a transformers model, and fails on request."""

import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers


class StandIn(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.url, self.requests, self.keys = f"http://127.0.0.1:{self.server_port}/v1", [], set()
        self.models = [{"id": "tiny"}]
        # From a request's number, what goes wrong with it.
        self.fault = lambda number: None
        # From a request's body, the bytes to stream in place of the model's answer.
        self.script = lambda body: None
        self.context = self.model.config.max_position_embeddings
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode() if content else b"")

    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self.reply(200, {"data": self.server.models})

    @torch.inference_mode()
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.requests.append(body)
        server.keys.add(key := self.headers["Authorization"])
        fault, tokens = server.fault(len(server.requests)), torch.tensor([body["prompt"]])
        if isinstance(fault, int):
            return self.reply(fault, {"error": f"no, {key}"})
        if tokens.shape[1] + body["max_tokens"] > server.context:
            return self.reply(400, {"error": f"maximum context length is {server.context} tokens"})
        if scripted := server.script(body):
            self.reply(200)
            return self.wfile.write(scripted)
        time.sleep(2 * (fault == "slow"))
        if body.get("echo"):
            scores = server.model(tokens).logits[0].log_softmax(-1)
            given = scores[range(tokens.shape[1] - 1), tokens[0, 1:]].tolist()
            best = [{"top": value} for value in scores.amax(-1).tolist()]
            found = {"token_logprobs": [None, *given, -1.0], "top_logprobs": [None, *best]}
            found = {"content": [{"logprob": -1.0}]} if fault == "no echo" else found
            return self.reply(200, {"choices": [{"text": "", "logprobs": found}]})
        new = server.model.generate(tokens, max_new_tokens=body["max_tokens"])[0, tokens.shape[1] :]
        texts = [
            server.tokenizer.decode(new[:n], skip_special_tokens=True) for n in range(len(new) + 1)
        ]
        events = [{"choices": [{"text": b[len(a) :]}]} for a, b in itertools.pairwise(texts)]
        is_cached = fault == "cached" and body["stream_options"]["include_usage"]
        reason = "stop" if new[-1] == server.tokenizer.eos_token_id else "length"
        events[-1]["choices"][0]["finish_reason"] = "abort" if fault == "abort" else reason
        events += [{"usage": {"prompt_tokens_details": {"cached_tokens": 3}}}] * is_cached
        self.reply(200)
        for event in events[: 1 if fault == "cut" else None]:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

"""Tiny chat models, and real `awq serve` processes on loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from support.checkpoints import quantized_model
from support.tiny import save_tiny, tiny_model, tiny_tokenizer

CONTEXT = 512
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# In the manner of Qwen's.
TEMPLATE = """
{%- if tools %}<s>system\n{{ tools | map(attribute="function.name") | join(", ") }} in <tool_call></s>{% endif %}
{%- for message in messages %}<s>{{ message.role }}\n{{ message.content.split("</think>")[-1] }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}<s>assistant\n{{ "<think>" if enable_thinking else "<think></think>" }}"""


def chat_tokenizer(template=TEMPLATE, added=TAGS, special=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def save_chat_model(folder, model_type="llama", context=CONTEXT):
    source = save_tiny(folder / "source", tiny_model(model_type, head_dim=32, max_position_embeddings=context))
    chat_tokenizer().save_pretrained(source)
    quantized_model(source).save_quantized(folder / "model")
    return folder / "model"


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self.key = process, log, key
        found = wait_for(lambda: re.search(r"http://127\.0\.0\.1:(\d+)", self.log()) or process.poll() is not None)
        assert process.poll() is None, self.log()
        self.port, self.url = int(found[1]), f"{found[0]}/v1"

    def log(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, connection, path, body=None, **headers):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request("GET" if body is None else "POST", path, data, key | headers)

    def ask(self, path, body=None, **headers):
        """The status, and the reply's JSON or text."""
        with self.connect() as connection:
            self.send(connection, path, body, **headers)
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.getheader("content-type") else text

    def metric(self, name):
        found = re.search(rf"^awq_{re.escape(name)} (\S+)", self.ask("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0.0

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.metric, ("running", "waiting", "cache_use_ratio"))))

    def processes(self):
        """Its own id and its children's, on Linux."""
        pid = self.process.pid
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


@contextmanager
def serving(model, log, *options, device="cpu", key=None):
    environment = {name: value for name, value in os.environ.items() if name != "AWQ_API_KEY"}
    environment |= ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}) | ({"AWQ_API_KEY": key} if key else {})
    command = [sys.executable, "-m", "awq", "serve", model, "--port", 0, "--name", "tiny", *options]
    with log.open("wb") as file, subprocess.Popen(list(map(str, command)), stderr=file, env=environment) as process:
        try:
            yield Server(process, log, key)
        finally:
            process.kill()

"""The serving engines: what each can serve, and the command that starts it. Nothing here runs one."""

from speculator.engines.interface import Engine
from speculator.engines.llama_cpp import LlamaCpp
from speculator.engines.sglang import Sglang
from speculator.engines.vllm import Vllm

SERVERS: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm, Sglang, LlamaCpp)}

"""The settings that a manifest may set: what shapes answers, and budgets.

Never a command, a path, a key, an address or a privacy setting, nor what could cut a device off
from the manifest that would undo it. A setting that is not listed here is the device's alone.
"""

_BY_TABLE = {
    "model": "budget_mb threads context kernels gpu_layers stop_tokens temperature top_p top_k "
    "min_p json_whitespace",
    "engine": "speculation slots queue cached_prefixes",
    "api": "aliases max_tokens parallel_tool_calls deadline_s",
    "vtg": "budget_mb flush_s daily_write_mb half_life hourly_intake_mb",
    "swarm": "quota_tokens",
    "verify": "roles retries command_timeout_s command_memory_mb judge_threshold",
    "heads": "budget_mb adopt",
    "specialists": "budget_mb",
    "policy": "start learn promote cpu_share generation_s drafters max_depth max_width "
    "max_branches min_threshold",
    "log": "level",
}

ALLOWED = frozenset(
    f"{table}.{name}" for table, names in _BY_TABLE.items() for name in names.split()
)

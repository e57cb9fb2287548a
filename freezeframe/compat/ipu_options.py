"""The `IPU_options` of Graphcore's port, as our `ipu` settings. Defaults here are the port's."""

from __future__ import annotations

from typing import Any

from freezeframe.compat.foreign import Foreign


def ipu_settings(options: Foreign) -> tuple[dict[str, Any], int]:
    """The `ipu` section, and the accumulation."""
    training, inference = options.section("training"), options.section("inference")

    def setting(key: str, default: Any) -> Any:
        return training.get(key, options.get(key, default))

    shares = setting("available_memory_proportion", {})
    settings = {
        "ipus": options.get("num_IPUs"),
        "replicas": setting("replication_factor", 1),
        "device_iterations": setting("batches_per_step", 8),
        "inference_iterations": inference.get("batches_per_step"),
        "partials": "fp16" if setting("enable_half_partials", True) else "fp32",
        "stochastic_rounding": setting("enableStochasticRounding", True),
        "floating_point_exceptions": setting("enableFloatingPointExceptions", True),
        "optimizer_state": "off-chip",
        "executable_cache": setting("executable_cache_dir", "./exps/exe_cache") or None,
    }
    if "pipelined_layers" in options:
        layers = options.section("pipelined_layers")
        settings["placement"] = {
            "text": [layers.get("txt_embeddings"), *layers.get("txt_transformer", []), layers.get("txt_proj")],
            "video": [layers.get("vid_patch_embed"), *layers.get("vid_blocks", []), layers.get("vid_proj")],
        }
    if shares:
        count = settings["ipus"] or 1 + max(int(name[3:]) for name in shares)
        settings["memory_proportion"] = [shares.get(f"IPU{number}", 0.6) for number in range(count)]
    return settings, training.get("gradientAccumulation", 15)

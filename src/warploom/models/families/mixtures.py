"""The feed-forward blocks of the families that have experts. Each function gives a layer's, dense or not."""

from typing import Any

from warploom.models.families.common import activation, mlp, one_of
from warploom.models.moe import Moe, Router
from warploom.models.shard import Experts
from warploom.models.spec import Ffn, Linear, unsupported
from warploom.ops.moe.gate import Gate

MOE_FIELDS = {"num_experts", "num_local_experts", "num_experts_per_tok"}
QWEN_FIELDS = MOE_FIELDS | {"moe_intermediate_size", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}
QWEN_FIELDS |= {"shared_expert_intermediate_size"}
DEEPSEEK_FIELDS = MOE_FIELDS | {"moe_intermediate_size", "norm_topk_prob", "n_routed_experts", "n_shared_experts"}
DEEPSEEK_FIELDS |= {"first_k_dense_replace", "n_group", "topk_group", "topk_method", "routed_scaling_factor"}
DEEPSEEK_FIELDS |= {"num_mtp_layers", "num_nextn_predict_layers"}


def mixtral_ffn(config: Any) -> Ffn:
    experts = Experts(config.num_local_experts, "num_local_experts")
    router = Router("gate", experts.size, config.hidden_size, config.num_experts_per_tok, renormalize=True)
    return Moe("mlp", router, experts, config.intermediate_size, Gate(activation(config)))


def qwen_ffn(config: Any, index: int, *, shared: bool) -> Ffn:
    """Qwen3.5 has lost the fields for dense layers, and always renormalises."""
    step, dense = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    if index in dense or config.num_experts <= 0 or (index + 1) % step:
        return mlp(config)
    experts, hidden = Experts(config.num_experts, "num_experts"), config.hidden_size
    return Moe(
        "mlp",
        Router("gate", experts.size, hidden, config.num_experts_per_tok, getattr(config, "norm_topk_prob", True)),
        experts,
        config.moe_intermediate_size,
        Gate(activation(config)),
        shared=mlp(config, width=config.shared_expert_intermediate_size, name="shared_expert") if shared else None,
        shared_gate=Linear("shared_expert_gate", 1, hidden) if shared else None,
    )


def deepseek_ffn(config: Any, index: int, *, sigmoid: bool) -> Ffn:
    """sigmoid: as V3 and GLM-4.5 route, rather than V2."""
    if index < config.first_k_dense_replace:
        return mlp(config)
    # The code that comes with these checkpoints obeys the next three fields, and Transformers does not.
    score, methods = ("sigmoid", ["noaux_tc"]) if sigmoid else ("softmax", ["greedy", "group_limited_greedy"])
    one_of("scoring_func", getattr(config, "scoring_func", score), [score])
    method = one_of("topk_method", getattr(config, "topk_method", "noaux_tc"), methods)
    if config.norm_topk_prob and not sigmoid:
        raise unsupported("norm_topk_prob=True")
    groups, top_groups = (1, 1) if method == "greedy" else (config.n_group, config.topk_group)
    experts, width = Experts(config.n_routed_experts, "n_routed_experts"), config.moe_intermediate_size
    router = Router(
        "gate",
        experts.size,
        config.hidden_size,
        config.num_experts_per_tok,
        config.norm_topk_prob,
        score=score,
        selection_bias=sigmoid,
        groups=groups,
        top_groups=top_groups,
        group_top=2 if sigmoid else 1,
        scale=config.routed_scaling_factor,
        fp32=True,
    )
    try:
        router.routing({}).check_choice(experts.size)
    except ValueError as error:
        raise unsupported(f"n_group {groups} and topk_group {top_groups}: {error}") from error
    shared = mlp(config, width=width * count, name="shared_experts") if (count := config.n_shared_experts) else None
    return Moe("mlp", router, experts, width, Gate(activation(config)), shared=shared)


def predictor_renames(config: Any) -> tuple[tuple[str, str], ...]:
    """A checkpoint may have a layer past the last, which predicts a further token. It is left unread."""
    return ((rf"^model\.layers\.{config.num_hidden_layers}\.", "mtp."),)

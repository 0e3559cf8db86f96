"""Losses and distances. Torch's own decompositions lower nearly all."""

from __future__ import annotations

import torch
from torch import Tensor

from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Record,
    Settings,
    with_settings,
)

REDUCTIONS = ("none", "mean", "sum")  # by the number that stands for each in an op


def _settings(a: Args) -> Settings | None:
    """The loss layer's settings. None for a loss with weights, since the constructor would need those tensors."""
    return None if a.get("weight") or a.get("pos_weight") else {"reduction": REDUCTIONS[a["reduction"]]}


def _cosine(first: Tensor, second: Tensor, dim: int, epsilon: float) -> Tensor:
    first, second = (
        x / x.norm(dim=dim, keepdim=True).clamp_min(epsilon) for x in torch.broadcast_tensors(first, second)
    )
    return (first * second).sum(dim)


def _loss(name: str, copied: str = "") -> Record:
    return OP(Layer(name, copied, _settings))


RECORDS = {
    "cosine_similarity": OP(Layer("CosineSimilarity", "dim eps"), decompose=_cosine),
    "pairwise_distance": OP(Layer("PairwiseDistance", "p eps keepdim")),
    "l1_loss": _loss("L1Loss")(Layer("SmoothL1Loss", "", with_settings(_settings, beta=0.0))),
    "mse_loss": _loss("MSELoss"),
    "smooth_l1_loss": _loss("SmoothL1Loss", "beta"),
    "huber_loss": _loss("HuberLoss", "delta"),
    "binary_cross_entropy": _loss("BCELoss"),
    "binary_cross_entropy_with_logits": _loss("BCEWithLogitsLoss"),
    "nll_loss_nd": _loss("NLLLoss", "ignore_index"),
    "cross_entropy_loss": _loss("CrossEntropyLoss", "ignore_index label_smoothing"),
    "kl_div": _loss("KLDivLoss", "log_target"),
    "poisson_nll_loss": _loss("PoissonNLLLoss", "log_input full eps"),
    "soft_margin_loss": _loss("SoftMarginLoss"),
    "multi_margin_loss": _loss("MultiMarginLoss", "p margin"),
    "multilabel_margin_loss": _loss("MultiLabelMarginLoss"),
    "hinge_embedding_loss": _loss("HingeEmbeddingLoss", "margin"),
    "cosine_embedding_loss": _loss("CosineEmbeddingLoss", "margin"),
    "margin_ranking_loss": _loss("MarginRankingLoss", "margin"),
    "triplet_margin_loss": _loss("TripletMarginLoss", "margin p eps swap"),
    "ctc_loss": OP(Layer("CTCLoss", "blank zero_infinity", _settings, (".IntList", ".Tensor"))),
}

"""The ops in plain PyTorch, written to be read. They are slow, and serve as the other back ends' oracle."""

import torch

from headlong.kernels.reference.attention import ReferenceAttentionOps
from headlong.kernels.reference.draft_expansion import ReferenceExpansionOps
from headlong.kernels.reference.model import ReferenceModelOps
from headlong.kernels.reference.sampling import ReferenceSamplingOps
from headlong.kernels.reference.slots import ReferenceSlotOps


class ReferenceKernels(
    ReferenceModelOps, ReferenceAttentionOps, ReferenceSamplingOps, ReferenceSlotOps, ReferenceExpansionOps
):
    def __init__(self, page_size: int = 16, dtype: torch.dtype = torch.float32) -> None:
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.page_size = page_size

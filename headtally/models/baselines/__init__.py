"""The baselines of the timing table. No trained weights ship with them."""

from headtally.models.baselines import cc2p, cpcnn, csrnet, dmcount, zoomcount

PUBLISHED_NETWORKS = {"csrnet": csrnet.PublishedCSRNet, "dm-count": dmcount.PublishedDMCount}
"""The modules that load their authors' checkpoints. Both are trained on ImageNet-normalised RGB."""

__all__ = ["PUBLISHED_NETWORKS", "cc2p", "cpcnn", "csrnet", "dmcount", "zoomcount"]

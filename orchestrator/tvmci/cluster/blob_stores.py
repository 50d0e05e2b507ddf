"""The head's two blob caches, which its service and its drivers share."""

from tvmci.cluster.records import get_cluster_directory
from tvmci_worker.host.blob_cache import BlobCache
from tvmci_worker.node.head_connection import BlobStoreName
from tvmci_worker.node.settings import NodeSettings

SUBMISSION_RETENTION_S = 14 * 86_400  # a submission's uploads and events are kept at least this long


def open_blob_stores(node: NodeSettings) -> dict[BlobStoreName, BlobCache]:
    """Uploads have their own cache: only a client can send one again, so builds must not evict it."""
    return {
        BlobStoreName.OUTPUTS: BlobCache(node.home / "cache", node.cache_size_bytes),
        BlobStoreName.UPLOADS: BlobCache(
            get_cluster_directory() / "uploads", node.cache_size_bytes, min_retention_s=SUBMISSION_RETENTION_S
        ),
    }

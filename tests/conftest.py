"""Keep every test on this machine, and give JAX eight devices. This must run before anything imports JAX."""

import os
import socket

# Google's libraries probe the cloud metadata address. A port that is bound and never listens refuses them at once.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
os.environ.update(
    dict.fromkeys(
        ["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], f"127.0.0.1:{_closed_port.getsockname()[1]}"
    ),
    NO_GCE_CHECK="true",
    GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support import ROOT, unavailable  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def airflow_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("airflow")))
        yield


@pytest.fixture
def operators():
    from tensorferry import operators

    return operators


@pytest.fixture(scope="session")
def fixtures():
    """Checkpoints written by real Orbax, MaxText, Tunix and transformers. They are kept outside the repository."""
    folder = ROOT / os.environ.get("TENSORFERRY_FIXTURES", "../shared/fixtures")
    if not folder.is_dir():
        unavailable(f"there are no fixtures at {folder}; set TENSORFERRY_FIXTURES")
    return folder.resolve()


@pytest.fixture(scope="session")
def models(fixtures):
    return fixtures / "models"


@pytest.fixture(scope="session")
def hub_model():
    """A small real Llama, in the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["config.json"])
    except Exception as error:
        unavailable(f"cannot download {name}: {error}")
    return name


@pytest.fixture
def llama(tmp_path):
    """A small random Llama as a Hugging Face folder. It needs no fixtures."""
    from llama_demo.base import choose

    choose(None, tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def small_io(monkeypatch):
    """Shrink blocks, pieces and chunks, so that tiny tensors take the paths of huge ones."""
    from tensorferry import machine
    from tensorferry.loaders import direct
    from tensorferry.readers import file_tensor, zarr
    from tensorferry.serializer import grouping, manifest, ocdbt, orbax_index, schedule

    for module in (file_tensor, zarr, grouping, schedule):
        monkeypatch.setattr(module, "IO_BYTES", 256)
    monkeypatch.setattr(manifest, "BLOCK_BYTES", 96)
    monkeypatch.setattr(orbax_index, "_CHUNK_BYTES", 512)
    monkeypatch.setattr(orbax_index, "_MIN_CHUNK_BYTES", 16)
    monkeypatch.setattr(ocdbt, "_NODE_KEYS", 3)
    monkeypatch.setattr(direct, "_SMALL_BYTES", 64)
    monkeypatch.setattr(machine, "MIN_BUDGET_BYTES", 1)
    zarr._parse.cache_clear()
    yield
    zarr._parse.cache_clear()

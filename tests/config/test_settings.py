import pytest

from covey.config.hub_settings import HubSettings
from covey.config.node_settings import NodeSettings
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

WINDOWS_CONFIG_TEXT = (
    '{\r\n"Topic": "café",\r\n"auth": "OPEN ",\r\n"requireSignatures": "yes",\r\n"port": "2100"}\r\n'
)


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("COVEY_NOTIFY_DESKTOP")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_with_crlf_and_bom_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(WINDOWS_CONFIG_TEXT.encode(encoding))
    expected = NodeSettings(topic="café", auth="open", require_signatures=True, port=2100)
    assert load_settings(StateDirectory(tmp_path), NodeSettings) == expected


def test_environment_overrides_file_and_falls_back_to_p2pa_variables(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"topic": "saved", "network": "lan"}')
    state_directory = StateDirectory(tmp_path)
    monkeypatch.setenv("P2PA_TOPIC", "theirs")
    monkeypatch.setenv("COVEY_DHT_BOOTSTRAP", "a:1, b:2")
    assert load_settings(state_directory, NodeSettings) == NodeSettings(
        topic="theirs", network="lan", dht_bootstrap=("a:1", "b:2")
    )
    monkeypatch.setenv("COVEY_TOPIC", "ours")
    assert load_settings(state_directory, NodeSettings).topic == "ours"
    monkeypatch.setenv("COVEY_LEASE_SECONDS", "soon")
    with pytest.raises(CoveyError, match=r"COVEY_LEASE_SECONDS cannot be 'soon'. Expected a whole number.$"):
        load_settings(state_directory, NodeSettings)


def test_relative_path_resolves_against_state_directory(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"hub_database": "sqlite:///data/hub.db"}')
    monkeypatch.setenv("COVEY_HUB_FILES", "files")
    settings = load_settings(StateDirectory(tmp_path), HubSettings)
    assert settings.hub_database == f"sqlite:///{tmp_path / 'data' / 'hub.db'}"
    assert settings.hub_files == str(tmp_path / "files")
    monkeypatch.setenv("COVEY_HUB_FILES", "s3://bucket/hub")
    assert load_settings(StateDirectory(tmp_path), HubSettings).hub_files == "s3://bucket/hub"


def test_p2pa_directory_is_never_selected(tmp_path, monkeypatch):
    monkeypatch.setenv("P2PA_CONFIG_DIR", str(tmp_path))
    assert StateDirectory.from_environment().path.endswith(".covey")

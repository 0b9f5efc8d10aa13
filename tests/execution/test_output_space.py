"""An output directory keeps one template space, whichever templates a node can download."""

import pytest

from bids_xai.errors import DownloadUnavailableError, NoInputError, UsageError
from bids_xai.space import template_source
from bids_xai.space.template_cache import DEFAULT_SPACE, EMBEDDED_SPACE
from bids_xai.workflows.planning.space import SpaceConflictError, choose_space, claim_space


@pytest.fixture
def choose_node_space(tmp_path, monkeypatch):
    """Return a function that chooses the space on a node with or without network access."""
    (tmp_path / "out").mkdir()

    def choose(settings, *, online):
        def ensure_cached(*_):
            if not online:
                raise DownloadUnavailableError("no route")

        monkeypatch.setattr(template_source, "_ensure_cached", ensure_cached)
        return choose_space([], settings, existing_space=None)

    return choose


def test_concurrent_node_adopts_first_recorded_space(choose_node_space, settings):
    node_settings = settings(participant_label=("01",))
    spaces = (
        choose_node_space(node_settings, online=False),
        choose_node_space(node_settings, online=True),
    )
    assert spaces == (EMBEDDED_SPACE, DEFAULT_SPACE)
    claim_space(spaces[:1], [], node_settings)
    with pytest.raises(SpaceConflictError):
        claim_space(spaces[1:], [], node_settings)
    assert choose_node_space(node_settings, online=True) == EMBEDDED_SPACE


def test_unavailable_recorded_template_raises_with_cause(choose_node_space, settings):
    claim_space([DEFAULT_SPACE], [], settings())
    with pytest.raises(NoInputError, match="no route"):
        choose_node_space(settings(), online=False)


def test_space_change_requires_run_on_all_participants(choose_node_space, settings):
    claim_space([DEFAULT_SPACE], [], settings())
    with pytest.raises(UsageError, match=f"is in the space {DEFAULT_SPACE}"):
        choose_node_space(settings(template="embedded", participant_label=("01",)), online=True)
    claim_space([EMBEDDED_SPACE], [], settings(template="embedded"))
    assert choose_node_space(settings(), online=True) == EMBEDDED_SPACE


def test_unexpected_download_error_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path))
    monkeypatch.setattr(template_source, "_download_files", lambda *_: object().TemplateFlowClient)
    with pytest.raises(NoInputError, match=r"AttributeError.*TemplateFlowClient"):
        template_source.resolve_space(DEFAULT_SPACE)

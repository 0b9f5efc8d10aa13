"""Prevent a model from overwriting the results of another model of the same name."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bids_xai.errors import CannotWriteError, UserError
from bids_xai.models.card import ModelCard, read_card
from bids_xai.outputs.names import GroupFiles, ParticipantFiles
from bids_xai.outputs.records import Evaluation, Prediction
from bids_xai.outputs.storage import read_record


def require_model_name(
    output_dir: Path, name: str, card: ModelCard | None, participant_ids: Iterable[str] = ()
) -> None:
    """Reject a model whose name belongs to another model in the output directory.

    Args:
        output_dir: The output directory, which need not exist.
        name: The name under which results will be written.
        card: The model. None for one that is about to be trained, and may replace models/<name>.
        participant_ids: The participants whose results will be written.

    Raises:
        CannotWriteError: If the name is taken.
    """
    files = GroupFiles(output_dir, name)
    stored_digest = None
    with suppress(UserError):
        stored_digest = read_card(files.model_dir, verify=False).digest
    expected_digest = card.digest if card else stored_digest
    if stored_digest not in (None, expected_digest):
        raise _make_name_error(files.model_dir, name)
    for path, digest, published in _find_external_results(files, participant_ids):
        # A release may convert the same published weights differently.
        is_same_published_model = card and published and published == card.published
        if digest != expected_digest and not is_same_published_model:
            raise _make_name_error(path, name)


def _make_name_error(path: Path, name: str) -> CannotWriteError:
    return CannotWriteError(
        f"{path} belongs to another model of the same name, {name!r}, whose results would be "
        "replaced. Pass --model-name, or use another output directory."
    )


def _find_external_results(
    files: GroupFiles, participant_ids: Iterable[str]
) -> Iterator[tuple[Path, str, str | None]]:
    """Yield the path, model digest and published name of results from outside models/.

    Those of a model that was in models/ are stale once it is deleted, and may be replaced.
    """
    evaluation = read_record(files.metrics, Evaluation)
    if evaluation and not evaluation.model_in_output:
        yield files.metrics, evaluation.model.digest, evaluation.model.published
    paths = [
        scan.get_prediction_path(files.model)
        for participant_id in participant_ids
        for scan in ParticipantFiles(files.output_dir, participant_id).list_scans()
    ]
    # All results with one name come from one model, so one record represents all other
    # participants.
    other_paths = files.output_dir.glob(f"sub-*/**/sub-*_model-{files.model}_prediction.json")
    paths.extend(islice(other_paths, 1))
    for path in paths:
        prediction = read_record(path, Prediction)
        if prediction and prediction.model_digest and not prediction.model_in_output:
            yield path, prediction.model_digest, prediction.published

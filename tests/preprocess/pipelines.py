"""Test helper that collects all outputs of a pipeline for one scan."""

from types import SimpleNamespace


def collect_pipeline_results(pipeline, spec):
    inspection = pipeline.inspect_scan()
    network_input = pipeline.build_network_input(spec)
    return SimpleNamespace(
        image=network_input.image,
        channels=network_input.channels,
        mask=pipeline.alignment.mask,
        template_to_scan=pipeline.alignment.transform.template_to_scan,
        check=inspection.qc_result,
        head=inspection.head,
        motion=inspection.motion,
    )

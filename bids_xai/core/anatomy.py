"""CerebrA label numbers of the structures that the code refers to by name, as (right, left)."""

HIPPOCAMPUS_LABELS = (48, 99)
AMYGDALA_LABELS = (19, 70)
LATERAL_VENTRICLE_LABELS = (41, 92)
INFERIOR_HORN_LABELS = (5, 56)
MIDLINE_VENTRICLE_LABELS = (29, 80, 37, 88)
"""The third ventricle, then the fourth."""
VENTRICLE_LABELS = (*LATERAL_VENTRICLE_LABELS, *INFERIOR_HORN_LABELS, *MIDLINE_VENTRICLE_LABELS)
THALAMUS_LABELS = (40, 91)
SUBCORTICAL_LABELS = (*HIPPOCAMPUS_LABELS, *AMYGDALA_LABELS, *THALAMUS_LABELS, 49, 100, 4, 55)
"""The grey matter adjacent to the ventricles, including the caudate and the accumbens."""
REPORTED_STRUCTURES = {
    "Hippocampus": HIPPOCAMPUS_LABELS,
    "Inferior horn": INFERIOR_HORN_LABELS,
    "Amygdala": AMYGDALA_LABELS,
    "Lateral ventricle": LATERAL_VENTRICLE_LABELS,
    "Thalamus": THALAMUS_LABELS,
}
"""The structures that have norms and are listed in the participant report."""
INTRACRANIAL = "Intracranial"

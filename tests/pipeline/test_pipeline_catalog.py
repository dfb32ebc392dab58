"""`warploom verify` checks each shipped pipeline at its fewest and most stages. A tuning file may name any between."""

from warploom import catalog, pipeline as pl
from warploom.gemm import candidates
from warploom.gemm.tiles import pipeline_of


def test_every_depth_that_a_tuning_file_can_name_is_sound():
    verified = {catalog._structure(pipeline.plan()) for pipeline in catalog.pipelines()}
    between = {}
    for variant in set(catalog._tunable_variants()):
        for depth in range(candidates.FEWEST_STAGES, candidates.stages_of(variant)):
            plan = pipeline_of(candidates.with_stages(variant, depth))[0]
            between.setdefault(catalog._structure(plan), plan)
    plans = [plan for structure, plan in between.items() if structure not in verified]
    assert plans
    for plan in plans:
        # The smallest cluster in which every set of peers that can has some, on tiles that use all stages twice.
        shape = max(plan._cluster_shapes, key=lambda sizes: sum(size == 2 for size in sizes.values()))
        verdict = pl.check(plan.protocol([plan.stages + 1, 0, plan.stages], shape))
        assert verdict.ok, f"{plan}\n{verdict}"

from ssd_ext.samples import Sample

SAMPLES = {
    "mine_hard_negatives": Sample(
        lambda scene: (-scene.scores[..., 0], scene.matches), lambda scene: [{"ratio": 0.5}, {"min_negatives": 250}]
    )
}

from ssd_ext.samples import Sample

SAMPLES = {"box_iou": Sample(lambda scene: (scene.priors, scene.predicted[0, :77]), per_image=False)}

# RIDE (Wang et al. 2021) with three experts and without the router. Each expert is trained with LDAM-DRW.
base: ldam_drw.yaml
data: {augment: crop_flip_rotate}
model: {name: resnet32_experts, experts: 3}
method: {name: ride}
optim: {nesterov: true, weight_decay: 5e-4}

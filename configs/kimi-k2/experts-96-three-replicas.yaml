# 36 hosts, as three replicas of experts-96.yaml.
extends: experts-96.yaml
name: kimi-k2-experts-96-three-replicas
data: {batch_size: 18}
cluster: {slices: 3}

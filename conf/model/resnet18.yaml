source: timm
name: resnet18.tv_in1k

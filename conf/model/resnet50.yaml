source: timm
name: resnet50.tv_in1k

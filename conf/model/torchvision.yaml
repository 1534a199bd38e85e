# Needs model.name, such as squeezenet1_1 or resnet50.IMAGENET1K_V1.
source: torchvision

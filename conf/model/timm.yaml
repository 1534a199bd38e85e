# Needs model.name, such as densenet121.tv_in1k or hf-hub:OWNER/MODEL.
source: timm

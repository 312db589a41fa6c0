# An MR scan and its label for training. Without --label, the label is passed over.
- _target_: LoadImaged
  keys: [image, label]
  ensure_channel_first: true
- _target_: Orientationd
  keys: [image, label]
  axcodes: RAS
- _target_: Spacingd
  keys: [image, label]
  pixdim: [1.0, 1.0, 1.0]
  mode: [bilinear, nearest]
- _target_: NormalizeIntensityd
  keys: image
  nonzero: true
- _target_: ResizeWithPadOrCropd
  keys: [image, label]
  spatial_size: [128, 128, 96]

# Image classification. accuracy is top-1.
name: image
source: evalkit.tasks.image:Image
architectures: ["*ForImageClassification*"]
metrics: [accuracy, top5, macro_f1, flips]
metric: accuracy
answer: label
columns:
  image: [image, img, file, file_name, filename, path, image_path]
  reference: [label_name, label_text, wnid, synset, label, labels, class, category, target, reference]
  id: [id, idx, image_id]
  group: [group, video, patient, patient_id]
file_columns: [image]

labels: null

# Named entities, from a tag for each word.
name: tagging
source: evalkit.tasks.tagging:Tagging
architectures: ["*ForTokenClassification"]
metrics: [entity_f1]
metric: entity_f1
batch_size: 16
answer: tags
columns:
  words: [tokens, words]
  reference: [ner_tags_name, tags_name, labels_name, ner_tags, tags, labels, ner, reference]
  id: [id, idx, uid]
  group: [group, document, doc, doc_id, document_id]

labels: null
tag_names: null

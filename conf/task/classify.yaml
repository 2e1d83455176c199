# Classification of a text or a pair of texts.
name: classify
source: evalkit.tasks.classify:Classify
architectures: ["*ForSequenceClassification"]
metrics: [accuracy, macro_f1, flips]
metric: accuracy
batch_size: 16
answer: label
columns:
  text: [text, sentence, sentence1, premise, question1, review, content, input]
  pair: [sentence2, hypothesis, question2, text_pair, text2]
  reference: [label_name, label_text, label, labels, class, category, sentiment, target, reference]
  id: [id, idx, uid]
  group: [group, doc, doc_id, document_id]

labels: null

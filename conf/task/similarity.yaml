# How alike two texts are, by an embedder.
name: similarity
source: evalkit.tasks.similarity:Similarity
metrics: [spearman]
metric: spearman
batch_size: 16
answer: number
columns:
  first: [sentence1, text1, sentence_a, text_a, s1, first]
  second: [sentence2, text2, sentence_b, text_b, s2, second]
  reference: [score, similarity_score, similarity, relatedness_score, label, reference]
  id: [id, idx, sid, pair_id]
  group: [group, doc, doc_id]

pooling: auto
prompt: auto

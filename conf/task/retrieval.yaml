# Search in a corpus, by an embedder. A metric takes any depth after its @.
name: retrieval
source: evalkit.tasks.retrieval:Retrieval
metrics: [ndcg@10, recall@10, overlap@10]
metric: ndcg@10
answer: documents
columns:
  query: [text, query, title]
  corpus: [corpus]
  # Of the corpus. Unless it is set, a document is its title and its text.
  document: null
  reference: [relevant]
  id: [_id, id, qid, query_id, num]
file_columns: [corpus]

index: new
pooling: auto
query_prompt: auto
document_prompt: auto

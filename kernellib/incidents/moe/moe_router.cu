// A small softmax router with the incident's row offset. A block takes a row, and a thread one expert.
// The logits are finite. An expert's rank is the number of experts ahead of it.
extern "C" __global__ void route(const float* logits, float* weights, int* ids, int experts, int topk) {
  __shared__ float everyone[1024];
  const int row = blockIdx.x, expert = threadIdx.x;
  const float* row_logits = logits + row * experts;
  const float mine = everyone[expert] = row_logits[expert];
  __syncthreads();

  unsigned rank = 0;
  float total = 0;
  for (int other = 0; other < experts; ++other) {
    rank += everyone[other] > mine || (everyone[other] == mine && other < expert);
    total += expf(everyone[other] - mine);
  }
  if (rank < topk) {
    const long long choice = (long long)row * topk + rank;
    weights[choice] = 1 / total;
    ids[choice] = expert;
  }
}

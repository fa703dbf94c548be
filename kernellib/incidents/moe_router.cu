// A small router with the incident's row offset. One warp takes a row, picks its best logits, and softmaxes those.
// The logits are finite, and topk is at most 32.

__device__ bool ahead(float logit, int id, float other, int other_id) {
  return logit > other || (logit == other && id < other_id);
}

extern "C" __global__ void route(const float* logits, float* weights, int* ids, int experts, int topk) {
  const int row = blockIdx.x, lane = threadIdx.x;
  const float* row_logits = logits + row * experts;

  float last = 3.4e38f, peak = 0, total = 0, my_power = 0;
  int last_id = -1, my_id = 0;
  for (int turn = 0; turn < topk; ++turn) {
    float best = -3.4e38f;
    int best_id = experts;
    for (int expert = lane; expert < experts; expert += 32) {
      const float logit = row_logits[expert];
      if (ahead(last, last_id, logit, expert) && ahead(logit, expert, best, best_id)) best = logit, best_id = expert;
    }
    for (int distance = 16; distance > 0; distance /= 2) {
      const float other = __shfl_xor_sync(~0u, best, distance);
      const int other_id = __shfl_xor_sync(~0u, best_id, distance);
      if (ahead(other, other_id, best, best_id)) best = other, best_id = other_id;
    }
    if (turn == 0) peak = best;
    const float power = expf(best - peak);
    if (turn == lane) my_power = power, my_id = best_id;
    total += power, last = best, last_id = best_id;
  }
  if (lane < topk) {
    const long long choice = (long long)row * topk + lane;
    weights[choice] = my_power / total;
    ids[choice] = my_id;
  }
}

// The steps along k that a tile covers. If SHARDED, the outer batch axis counts shards, and each takes a run of them.
#pragma once

struct Steps {
  int first, count;
};

DEVICE Steps steps_of(const Params& p, const Origin& origin) {
  if constexpr (!SHARDED) return {0, p.steps};
  const int first = origin.outer * p.steps_in_shard;
  return {first, min(p.steps_in_shard, p.steps - first)};
}

// Rasterisation: tiles snake through bands of rows, so that those in flight together share operands in L2.
#pragma once

template <int ROWS, int COLUMNS> DEVICE Origin origin_of(const Params& p, int tile) {
  const auto [matrix, in_matrix] = p.tiles_in_matrix.divide(tile);
  const auto [outer, inner] = p.inner_batch.divide(matrix);
  const auto [band, in_band] = p.tiles_in_band.divide(in_matrix);
  const auto [forward, down] = (band == p.last_band ? p.last_band_height : p.band_height).divide(in_band);
  const int across = band % 2 ? p.tiles_across - 1 - forward : forward;
  return {outer, inner, int(band * p.band_height.value + down) * ROWS, across * COLUMNS};
}

// A whole Ghost module for inference on channels-last maps, from weights that are packed on every call. The
// 1x1 convolution of a band goes a panel at a time into a buffer in L2, and never reaches memory.
#include "cpu/ghost/matmul.h"
#include "cpu/ghost/sweep.h"
#include "cpu/ghost/tiling.h"

namespace adderops::ghost {
namespace {

template <class T>
void forward(const adderops_ghost_module &module, const adderops_ghost_module_tensors &all,
             const adderops_runtime &runtime) {
  const adderops_ghost_tensors &tensors = all.ghost;
  thread_local Scratch packed_memory, panel_memory;
  const Cheap<T> cheap(module.ghost, packed_memory);
  cheap.pack(tensors);
  const int64_t depth = module.channels, width = cheap.input[3];
  const Panels<T> panels(cheap.input[1]);
  T *const weights = panel_memory.get<T>(panels.vectors * kLanes<T> * depth);
  std::vector<int64_t> panel_of;
  for (int64_t panel = 0; panel < panels.count; ++panel) {
    const Range columns = panels.column_range(panel);
    pack_panel(static_cast<const T *>(all.conv) + columns.begin * depth, depth, 1, columns.size(), depth,
               weights + columns.begin * depth);
    panel_of.resize(panels.vector_range(panel).end, panel);
  }
  const auto input = Maps<T>::dense(tensors.input, {cheap.input[0], depth, cheap.input[2], width}, true);
  const auto residual = Maps<T>::dense(tensors.residual, cheap.output, true);
  // A tile of the product takes about as long for each kStepDepth as the Ghost operator for its row.
  const Pass<T> pass{{input, residual},
                     Maps<T>::dense(tensors.output, cheap.output, true),
                     row_loops(cheap) + depth / kStepDepth};
  Tiling<T>(cheap, cheap.output, runtime, depth)
      .run(pass, [&](Tile tile, int64_t, const Maps<T> &written, Workspace<T> &space) {
        thread_local Scratch raw_memory;
        thread_local Maps<T> raw;
        const Range blocks = panels.vector_range(panel_of[tile.block]), rows = cheap.reach(tile.rows);
        if (tile.block == blocks.begin || tile.first) {
          const int64_t pitch = blocks.size() * kLanes<T>, first = blocks.begin * kLanes<T>;
          raw = {raw_memory.get<T>(rows.size() * width * pitch), 0, 1, pitch,
                 -rows.begin * width * pitch - first};
          const Rows<T> a{input.at(tile.sample, 0, rows.begin * width), rows.size() * width, depth, depth};
          multiply(a, weights + first * depth, pitch, raw.data, pitch, space.traffic);
        }
        write_tile(cheap, raw, residual, written, tile, space);
      });
}

} // namespace
} // namespace adderops::ghost

const char *adderops_ghost_module_forward(const adderops_ghost_module *module,
                                          const adderops_ghost_module_tensors *tensors,
                                          const adderops_runtime *runtime) {
  return adderops::dispatch(module->ghost.dtype,
                            [&]<class T>(T) { adderops::ghost::forward<T>(*module, *tensors, *runtime); });
}

#include "measure/verify/workload.hpp"

#include "measure/verify/chain_workload.hpp"
#include "measure/verify/pass_workload.hpp"
#include "measure/verify/product_workload.hpp"
#include "measure/verify/quantize_workload.hpp"

namespace matmill::measure {

std::unique_ptr<Workload> make_workload(const Case& spec, Memory& memory, int weight_copies) {
  if (spec.task == Task::quantize) return make_quantize_workload(spec, memory, weight_copies);
  if (spec.task == Task::chain) return make_chain_workload(spec, memory, weight_copies);
  if (spec.pass) return std::make_unique<PassWorkload>(spec, memory, weight_copies);
  if (spec.task == Task::layer) return std::make_unique<LayerWorkload>(spec, memory, weight_copies);
  return std::make_unique<ProductWorkload>(spec, memory, weight_copies);
}

}  // namespace matmill::measure

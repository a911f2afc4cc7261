#include "vulkan/queue/queue.h"

#include <algorithm>

#include "vulkan/counters.h"

namespace gpuops::vulkan {
namespace {

// A host that runs far ahead of the GPU would otherwise pile up command buffers.
constexpr size_t kMaxInFlight = 256;

}  // namespace

Queue::Queue(const Device& device, std::function<void()> reclaim)
    : device_(device),
      reclaim_(std::move(reclaim)),
      pipelines_(device),
      progress_(device, false),
      bindings_(device, false) {
  device.api().GetDeviceQueue(device.handle(), device.queue_family(), 0, &handle_);
}

Queue::Batch& Queue::recording() {
  if (!recording_) retrying([this] { begin_recording(); });
  return *recording_;
}

void Queue::begin_recording() {
  if (in_flight_.size() >= kMaxInFlight) wait(in_flight_.front()->ticket);
  if (idle_.empty()) idle_.push_back(std::make_unique<Batch>(device_));
  idle_.back()->commands.begin(VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
  recording_ = std::move(idle_.back());
  idle_.pop_back();
  phase_ = Phase::Start;
}

VkCommandBuffer Queue::enter(Phase phase, bool may_overlap) {
  const CommandBuffer& commands = recording().commands;
  // The first command needs a barrier only if an earlier submission may still be running.
  const bool ordered = phase_ == Phase::Start ? in_flight_.empty() : phase == phase_ && may_overlap;
  if (!ordered) commands.barrier();
  phase_ = phase;
  return commands.handle();
}

void Queue::use(const std::shared_ptr<const Buffer>& buffer) {
  auto& buffers = recording().buffers;
  if (std::ranges::find(buffers, buffer) != buffers.end()) return;
  buffers.push_back(buffer);
  if (buffer->shared_with_other_api()) transfer_ownership(*buffer, true);
}

void Queue::transfer_ownership(const Buffer& buffer, bool acquire) {
  const VkBufferMemoryBarrier transfer{
      .sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER,
      .srcAccessMask = acquire ? 0 : kWrites,
      .dstAccessMask = acquire ? kAccesses : 0,
      .srcQueueFamilyIndex = acquire ? VK_QUEUE_FAMILY_EXTERNAL : device_.queue_family(),
      .dstQueueFamilyIndex = acquire ? device_.queue_family() : VK_QUEUE_FAMILY_EXTERNAL,
      .buffer = buffer.handle(),
      .size = VK_WHOLE_SIZE};
  device_.api().CmdPipelineBarrier(recording_->commands.handle(), kWork, kWork, 0, 0, nullptr, 1,
                                   &transfer, 0, nullptr);
}

void Queue::copy(const Span& from, const Span& to, uint64_t bytes, Phase phase) {
  use(from.buffer);
  use(to.buffer);
  const VkBufferCopy region{.srcOffset = from.offset, .dstOffset = to.offset, .size = bytes};
  device_.api().CmdCopyBuffer(enter(phase, true), from.buffer->handle(), to.buffer->handle(), 1,
                              &region);
}

void Queue::upload(const Span& from, const Span& to, uint64_t bytes) {
  copy(from, to, bytes, Phase::Upload);
}

void Queue::download(const Span& from, const Span& to, uint64_t bytes) {
  copy(from, to, bytes, Phase::Download);
}

void Queue::fill(const Span& to, uint64_t bytes, uint32_t word) {
  use(to.buffer);
  device_.api().CmdFillBuffer(enter(Phase::Upload, true), to.buffer->handle(), to.offset, bytes,
                              word);
}

void Queue::write(const Span& to, std::span<const std::byte> bytes) {
  use(to.buffer);
  constexpr size_t kMostBytes = 65536;  // of one command
  for (size_t done = 0; done < bytes.size(); done += kMostBytes) {
    device_.api().CmdUpdateBuffer(enter(Phase::Upload, true), to.buffer->handle(), to.offset + done,
                                  std::min(kMostBytes, bytes.size() - done), &bytes[done]);
  }
}

void Queue::dispatch(const Specialization& kernel, std::span<const std::byte> push, uint64_t groups,
                     bool independent, const std::shared_ptr<const Textures>& textures) {
  if (groups == 0) return;
  const Grid grid(device_, groups);
  VkPipeline pipeline = pipeline_of(kernel)->get();
  const bool timed = profiling();
  VkCommandBuffer commands = enter(Phase::Dispatch, independent && !timed);
  VkPipelineLayout layout = pipelines_.layout(kernel);
  recording_->commands.bind(pipeline, layout, push);
  if (kernel.uses_textures()) {
    recording_->objects.push_back(textures);
    VkDescriptorSet descriptors = textures->descriptors();
    device_.api().CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1,
                                        &descriptors, 0, nullptr);
  }
  if (timed) retrying([&] { recording_->stopwatch.before(commands, kernel, groups); });
  recording_->commands.dispatch(grid);
  if (timed) recording_->stopwatch.after(commands);
  ++counters.dispatches;
}

const std::shared_ptr<const Pipelines::Pipeline>& Queue::pipeline_of(const Specialization& kernel) {
  return *retrying([&] { return &pipelines_.get(kernel, submitted_ + 1, retired()); });
}

std::shared_ptr<const Sequence> Queue::encode(std::span<const Dispatch> dispatches) {
  const auto sequence = std::make_shared<Sequence>(
      Sequence{.commands = CommandBuffer(device_, VK_COMMAND_BUFFER_LEVEL_SECONDARY)});
  const CommandBuffer& commands = sequence->commands;
  commands.begin(VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
  for (const auto& [kernel, push, groups, independent] : dispatches) {
    if (!independent && !sequence->pipelines.empty()) commands.barrier();
    VkPipeline pipeline = sequence->pipelines.emplace_back(pipeline_of(kernel))->get();
    commands.bind(pipeline, pipelines_.layout(kernel), push);
    commands.dispatch(Grid(device_, groups));
  }
  commands.end();
  return sequence;
}

void Queue::run(const std::shared_ptr<const Sequence>& sequence) {
  recording().objects.push_back(sequence);
  VkCommandBuffer inner = sequence->commands.handle();
  device_.api().CmdExecuteCommands(enter(Phase::Dispatch, false), 1, &inner);
  counters.dispatches += sequence->pipelines.size();
}

void Queue::prepare(const std::shared_ptr<const Textures>& textures) {
  recording().objects.push_back(textures);
  textures->record_first_use(enter(Phase::Separated, false));
}

void Queue::stamp(const std::shared_ptr<const Timestamp>& timestamp) {
  recording().objects.push_back(timestamp);
  timestamp->write(enter(Phase::Separated, false));
}

void Queue::end_recording() {
  const Batch& batch = recording();
  batch.commands.barrier(VK_PIPELINE_STAGE_HOST_BIT,
                         VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  for (const auto& buffer : batch.buffers) {
    if (buffer->shared_with_other_api()) transfer_ownership(*buffer, false);
  }
  batch.commands.end();
}

Queue::Ticket Queue::submit(const Handshake* handshake) {
  end_recording();
  Batch& batch = *recording_;
  // Slot 0 is the queue's own progress; slot 1 is used only with a handshake.
  const uint32_t waits = handshake != nullptr ? 1 : 0;
  const uint64_t start = handshake != nullptr ? handshake->start : 0;
  const std::array<VkSemaphore, 2> semaphores{
      progress_.handle(), handshake != nullptr ? handshake->timeline->handle() : VK_NULL_HANDLE};
  const std::array<uint64_t, 2> signals{submitted_ + 1, start + 1};
  const VkPipelineStageFlags stage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  const VkTimelineSemaphoreSubmitInfo values{
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .waitSemaphoreValueCount = waits,
      .pWaitSemaphoreValues = &start,
      .signalSemaphoreValueCount = 1 + waits,
      .pSignalSemaphoreValues = signals.data()};
  VkCommandBuffer commands = batch.commands.handle();
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &values,
                          .waitSemaphoreCount = waits,
                          .pWaitSemaphores = &semaphores[1],
                          .pWaitDstStageMask = &stage,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands,
                          .signalSemaphoreCount = 1 + waits,
                          .pSignalSemaphores = semaphores.data()};
  batch.stopwatch.note_submission();
  retrying([&] {
    device_.check(device_.api().QueueSubmit(handle_, 1, &info, VK_NULL_HANDLE), "vkQueueSubmit");
  });
  batch.ticket = ++submitted_;
  in_flight_.push_back(std::move(recording_));
  ++counters.submissions;
  return submitted_;
}

void Queue::discard() {
  // NVIDIA's driver can hang on a command buffer that was reset in the middle of a recording.
  recording_.reset();
}

void Queue::abandon() {
  for (; !in_flight_.empty(); in_flight_.pop_front()) recycle(std::move(in_flight_.front()));
}

void Queue::wait(Ticket ticket) {
  device_.check(VK_SUCCESS, "a wait");
  if (in_flight_.empty() || in_flight_.front()->ticket > ticket) return;
  progress_.wait(ticket);
  retire(ticket);
}

void Queue::retire_completed() {
  device_.check(VK_SUCCESS, "an op");
  if (!in_flight_.empty()) retire(progress_.value());
}

void Queue::retire(Ticket completed) {
  while (!in_flight_.empty() && in_flight_.front()->ticket <= completed) {
    in_flight_.front()->stopwatch.report(clock_);
    recycle(std::move(in_flight_.front()));
    in_flight_.pop_front();
  }
}

void Queue::recycle(std::unique_ptr<Batch> batch) {
  batch->buffers.clear();
  batch->objects.clear();
  batch->stopwatch.clear();
  idle_.push_back(std::move(batch));
}

void Queue::bind_sparse(const VkSparseBufferMemoryBindInfo& binds) {
  const uint64_t done = bindings_submitted_ + 1;
  VkSemaphore semaphore = bindings_.handle();
  const VkTimelineSemaphoreSubmitInfo values{
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .signalSemaphoreValueCount = 1,
      .pSignalSemaphoreValues = &done};
  const VkBindSparseInfo info{.sType = VK_STRUCTURE_TYPE_BIND_SPARSE_INFO,
                              .pNext = &values,
                              .bufferBindCount = 1,
                              .pBufferBinds = &binds,
                              .signalSemaphoreCount = 1,
                              .pSignalSemaphores = &semaphore};
  device_.check(device_.api().QueueBindSparse(handle_, 1, &info, VK_NULL_HANDLE),
                "vkQueueBindSparse");
  bindings_submitted_ = done;
  bindings_.wait(done);
}

}  // namespace gpuops::vulkan

import Compiler
import Elaborate
import Steps

/-! The forks that elaborate files. They are confined and limited, and send back only a report and declarations. -/
open Lean Elab

namespace Vouch

inductive Fork
  | statements | candidates

namespace Fork

/-- These are in `confine.c`, which says what they do. -/
@[extern "vouch_start"] opaque start : BaseIO Unit
@[extern "vouch_limit"] opaque limit (milliseconds mebibytes : UInt32) : BaseIO Unit
@[extern "vouch_fork"] opaque create (fork : Fork) : BaseIO UInt32
@[extern "vouch_is_fit"] opaque isFit (fork : Fork) : BaseIO Bool
@[extern "vouch_send"] opaque send (fork : Fork) (frame : @& ByteArray) : BaseIO Unit
@[extern "vouch_receive"] opaque receive (fork : Fork) : BaseIO (Option ByteArray)
@[extern "vouch_reap"] opaque reap (fork : Fork) : BaseIO UInt32
@[extern "vouch_leave"] opaque leave : BaseIO Unit

def parse [FromJson α] (bytes : ByteArray) : Option α :=
  (String.fromUTF8? bytes).bind fun text => (Json.parse text >>= fromJson?).toOption

/-- A file up to its first theorem, or up to the last one of the statement. The proofs of a group usually share that. -/
structure Preamble where
  /-- With the theorem's keyword, which shows that the command before it has ended. -/
  text : String
  settings : String
  progress : Progress

def runCommand (job : Job) (settings : String) (onCode : BaseIO Unit) (stx : Syntax) (isGated : Bool) :
    Command.CommandElabM (Option Refusal) := fun context state => do
  Compiler.watch.set (if isGated then some { source := job.source, onCode } else none)
  let stx := Steps.prepared context.fileMap.source s!"{settings} {isGated}\n" stx
  let run := Command.withInitQuotContext (some (hash context.cmdPos.byteIdx)) (withLogging (withRef stx (Command.elabCommand stx)))
  let result ← (run context state).toBaseIO
  let stoppedWith ← Steps.stoppedWith.swap {}
  if stoppedWith.hasErrors then
    state.modify fun now => if now.messages.hasErrors then now else { now with messages := now.messages ++ stoppedWith }
  else if let .error error := result then throw error
  return (← Compiler.watch.swap none).bind (·.refusal)

/-- `perform`, from the longest of the last file's `preambles` that the job begins with and may trust. -/
unsafe def performQuickly (base : Environment) (preambles : IO.Ref (Array Preamble)) (onCode : BaseIO Unit) (job : Job)
    (claims : ByteArray) : IO (Report × ByteArray) := do
  let settings := s!"{job.checked} {job.limits.heartbeats}"
  let isTrusted (size : Nat) := !job.gated || size ≤ job.trusted
  let slice (first size : Nat) := String.Pos.Raw.extract job.source ⟨first⟩ ⟨first + size⟩
  preambles.modify (·.filter fun known =>
    known.settings == settings && isTrusted known.text.utf8ByteSize && job.source.startsWith known.text)
  let known := (← preambles.get).back?
  let beforeCommand (progress : Progress) : IO Unit := do
    let place := progress.position.pos.byteIdx
    let some word := ["theorem ", "lemma "].find? fun word => slice place word.length == word | return
    if isTrusted (place + word.length) && known.all (·.text.utf8ByteSize ≤ place) then
      preambles.modify fun kept => (kept.take 1).push { text := slice 0 (place + word.length), settings, progress }
  -- Lean's own tactics and macros are compiled into its library, but by default they are interpreted all the same.
  let options := Options.setBool {} `interpreter.prefer_native true
  perform base { options, run := runCommand job settings onCode, beforeCommand } job claims (known.map (·.progress))

/-- An empty frame before the report says that the candidate has code of its own. It is sent before that code can run. -/
unsafe def serve (fork : Fork) (base : Environment) : IO Unit := do
  let preambles ← IO.mkRef #[]
  while let some (job : Job) := (← fork.receive).bind parse do
    let (report, bytes) ← performQuickly base preambles (fork.send .empty) job ((← fork.receive).getD .empty)
    fork.send (toJson report).compress.toUTF8
    fork.send bytes

def lost (how : UInt32) : Report :=
  let (code, detail) := match how with
    | 1 => ("time_limit", "")
    | 2 => ("memory_limit", "")
    | 3 => ("worker_died", "its fork was killed")
    | _ => ("crashed", "Lean ended while elaborating it")
  stopped "elaboration" code detail

/-- A fork costs more than most proofs do, so one goes on until it fails, grows, or has had a candidate's code in it. -/
unsafe def run (base : Environment) (job : Job) (claims : ByteArray) : IO (Report × ByteArray) := do
  let fork : Fork := if job.isStatement then .statements else .candidates
  if job.isApart || !(← fork.isFit) then
    discard fork.reap
    match ← fork.create with
    | 0 => try fork.serve base finally leave
    | 1 => pure ()
    | _ => return (stopped "worker" "worker_died" "it could not fork", .empty)
  limit job.limits.milliseconds.toUInt32 job.limits.mebibytes.toUInt32
  fork.send (toJson job).compress.toUTF8
  fork.send claims
  let mut (frame, isSpent) := (← fork.receive, job.isApart)
  while frame.any (·.isEmpty) do (frame, isSpent) := (← fork.receive, true)
  if let some (report : Report) := frame.bind parse then
    if let some bytes ← fork.receive then
      if isSpent then discard fork.reap
      return (report.vetted, bytes)
  return (lost (← fork.reap), .empty)

end Fork
end Vouch

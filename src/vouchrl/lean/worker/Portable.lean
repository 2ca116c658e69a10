import Elaborate
import Judge

/-!
The portable path, which a project's own `lean --run` interprets. With `audit` as its first argument it is the worker,
and with `elaborate` it performs the jobs that a worker asks for. `workers.py` starts both, passes their messages on
and holds them to their limits. A message is a line of JSON, and then as many bytes as its `size` says.
-/
open Lean Elab

namespace Vouch.Portable

def send (output : IO.FS.Stream) (name : String) (content : Json) (bytes : ByteArray) : IO Unit := do
  say output [(name, content), ("size", toJson bytes.size)]
  output.write bytes
  output.flush

def receive (α : Type) [FromJson α] (input : IO.FS.Stream) (name : String) : IO (α × ByteArray) := do
  let message ← parseJson Json (← input.getLine)
  let size ← IO.ofExcept (message.getObjValAs? Nat "size")
  let bytes ← if size == 0 then pure ByteArray.empty else input.read size.toUSize
  return (← IO.ofExcept (message.getObjValAs? α name), bytes)

def replay (imports : Environment) (declarations : Array Declaration) : AuditM ConstMap := do
  match ← (runCore imports (declarations.forM fun declaration => addDecl declaration)).toBaseIO with
  | .ok (_, env) => return env.constants
  | .error error => throw ⟨"kernel_error", toString ((toString error).take longestMessage)⟩

unsafe def audit (input output : IO.FS.Stream) (env : Environment) : IO Unit := do
  let engine : Engine := {
    base := { env, clean := ← IO.mkRef {}, replay := fun declarations _ => replay env declarations }
    run := fun job claims => do
      send output "job" (toJson job) claims
      try
        let (report, bytes) ← receive Report input "report"
        return (if job.isStatement then report else report.vetted, bytes)
      catch _ => return (stopped "elaboration" "crashed" "its report is malformed", ByteArray.empty)
    limit := fun limits => say output [("limits", toJson limits)]
    references := ← IO.mkRef #[] }
  -- A process is too dear here to elaborate a file twice, so the kernel is on from the start.
  serve input output fun request => judge engine { request with asksKernel := true }

unsafe def elaborate (input output : IO.FS.Stream) (env : Environment) : IO Unit := do
  let runner : Runner := { options := {}, run := fun stx _ => do Command.elabCommandTopLevel stx; return none }
  say output [("ready", toJson true)]
  repeat
    let (job, claims) ← receive Job input "job"
    let (report, bytes) ← perform env runner job claims
    send output "report" (toJson report) bytes

unsafe def work (role : String) (modules : List String) : IO Unit := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  discard (IO.setStdout (← IO.getStderr))
  -- `LEAN_PATH` has only our own modules, whose names a project may use too.
  searchPathRef.set (System.SearchPath.parse ((← IO.getEnv "VOUCHRL_PATH").getD ""))
  enableInitializersExecution
  let inputCtx := Parser.mkInputContext (String.join (modules.map fun name => s!"import {name}\n")) "proof.lean"
  let (header, _, log) ← Parser.parseHeader inputCtx
  let (env, log) ← processHeader header {} log inputCtx
  if let some note := (← addMessages #[] log).find? (·.severity == "error") then
    say output [("failure", toJson note.text)]
  else (if role == "audit" then audit else elaborate) input output (env.setMainModule `Proof)

/-- Works in a thread, whose stack `lean --tstack` sizes, and exits once the owner's end of the pipe `lifeline` closes. -/
unsafe def main : List String → IO UInt32
  | role :: lifeline :: modules => do
    discard <| IO.asTask (prio := Task.Priority.dedicated) do
      try work role modules finally (IO.Process.exit 1 : IO Unit)
    discard (← IO.FS.Handle.mk lifeline IO.FS.Mode.read).getLine
    IO.Process.exit 0
  | _ => return 2

end Vouch.Portable
